"""Update rules, one family a file. Each is its maths on one array."""
