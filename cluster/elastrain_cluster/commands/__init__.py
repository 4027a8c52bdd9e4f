"""Each imports a service only when it runs, so that its --help is quick."""
