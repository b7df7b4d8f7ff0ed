"""What training scripts call. It imports no Streamlit."""
