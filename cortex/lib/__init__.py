"""Everything that does not depend on how a request arrived."""
