"""The rules that diagnose a run. They read only what is stored, so a live run and its files get the same findings."""
