"""Plan once, record raw, decode later: how a step's tensors become rows with little work in the training thread."""
