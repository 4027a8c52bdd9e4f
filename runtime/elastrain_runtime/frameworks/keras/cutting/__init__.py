"""From a traced step to the graphs of a part and of a commit, or to the reason why the step stays whole."""
