"""Risk in plain words, the assessment, and the report as PDF and DOCX."""
