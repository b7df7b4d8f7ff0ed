"""The Ledger page's parts."""
