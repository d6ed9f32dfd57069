"""How a distributed optimizer exchanges gradients. docs/architecture.md has the protocol."""
