"""The stage contract, chains, and the one engine that runs them."""
