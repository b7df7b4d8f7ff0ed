"""What the pages share: the frame, the workspace, phrases and common widgets."""
