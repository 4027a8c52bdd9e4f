"""The travelling salesman problem, on which the search is measured against known optima."""
