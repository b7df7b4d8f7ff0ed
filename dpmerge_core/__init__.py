"""All of dpmerge's logic. Internal: programs import `dpmerge`."""
