"""From a recording of torch's operators to vectorised machine code. It knows operators, and no loss."""
