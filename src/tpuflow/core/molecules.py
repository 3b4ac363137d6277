"""How a prepared row holds a molecule: a line for each heavy atom, and zeros after the last."""

# The first fields, with the number of values that each takes. The element counts from 1.
ATOM_FIELDS = {
    "element": 120,
    "neighbours": 9,
    "charge": 7,
    "hydrogens": 5,
    "hybridisation": 9,
    "chirality": 3,
    "aromatic": 2,
    "in a ring": 2,
}
# Then come the atom at the other end of each bond, and each bond's kind from 1, or 0 for no bond.
MAX_BONDS = 8
BOND_KINDS = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC", "STEREOE", "STEREOZ")
PLAIN_BONDS = 4  # the first kinds, which are all that a model knows if its row does not say more
FIELDS = len(ATOM_FIELDS) + 2 * MAX_BONDS
