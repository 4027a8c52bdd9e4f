"""How much of the queue gets an expected start. The expander foretells, and the job manager shows it."""

FORETOLD_PLACES = 200
TOO_FAR_BACK = "Its start is not known yet, since too much has to happen before it."
