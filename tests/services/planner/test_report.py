from elastrain_planner.model import Answer, Plan
from elastrain_planner.report.as_text import FRONT_HEADER, front_rows
from tests.services.planner.builders import HOUR, order


def test_the_worth_of_a_day_is_given_only_for_a_wait_of_more_than_a_day():
    front = tuple(Plan((), (), cost, hours * HOUR) for hours, cost in [(10, 500), (11, 400), (59, 100)])
    rows = front_rows(order(), Answer(front[0], 0, 0, 0, front=front), now=0)
    savings = [row[FRONT_HEADER.index("WAITING SAVES")] for row in rows]
    assert savings == ["", "$100.00 in 1h", "$300.00 in 2d, or $150.00 a day"]
