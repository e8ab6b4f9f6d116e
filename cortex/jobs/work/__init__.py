"""A worker: it takes messages, holds their leases, and stores what its runners give."""
