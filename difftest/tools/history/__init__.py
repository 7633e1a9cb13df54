"""`difftest history`: how failures and accuracy changed over several stored runs."""
