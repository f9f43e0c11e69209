"""What a model computes, with no word of how or where: ops, values, weights, and the state kept."""
