"""The training and validation steps of a model, whole or shared among workers."""
