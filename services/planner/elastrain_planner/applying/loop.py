"""The launch loop: read the plans, decide, store the decision, and only then act on it."""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future

from elastrain.base.errors import ElastrainError
from elastrain.base.rpc.wire import StaleEtagError
from elastrain.v1 import lease_service_pb2 as pb
from elastrain.v1.lease_service_pb2_grpc import LeaseServiceStub
from elastrain_planner.applying import replanning
from elastrain_planner.applying.fleet import Fleet
from elastrain_planner.applying.steering import steer
from elastrain_planner.applying.working_plan import WorkingPlan
from elastrain_planner.model import Plan

log = logging.getLogger(__name__)

_LIST_FAILS = "Nothing is launched, since VMs cannot be listed: "


class LaunchLoop:
    def __init__(self, job_manager: LeaseServiceStub, fleet: Fleet) -> None:
        self._job_manager = job_manager
        self._provider = fleet.provider
        self._fleet = fleet
        self._searches: dict[str, tuple[list[str], Future[Plan]]] = {}

    def run_round(self) -> None:
        self._fleet.collect()
        polled = self._job_manager.PollAppliedPlans(pb.PollAppliedPlansRequest(provider=self._provider.kind))
        leases: list[pb.Lease] = []
        for plan in polled.applied_plans:
            if plan.provider != self._provider.kind:
                continue  # a trial must never reach a cloud
            try:
                plan = self._advance(plan, polled.read_time.seconds, polled.lease_tokens)
            except StaleEtagError:
                pass  # the next round sees the change
            except Exception:  # the other plans' VMs must still be released
                log.exception("Plan %s could not be advanced", plan.id)
            leases += plan.leases
        self._fleet.reconcile(leases, polled.lease_prefix)
        for name in self._searches.keys() - {plan.name for plan in polled.applied_plans}:
            del self._searches[name]

    def _advance(self, plan: pb.AppliedPlan, now: int, tokens: Mapping[str, str]) -> pb.AppliedPlan:
        working = steer(plan, self._fleet.sightings(now), now, self._provider.launch_timeout)
        if working.unplanned_tasks():
            self._replan(working)
        self._tell_of_the_list(working)
        if working.plan == plan:
            return plan
        request = pb.UpdateAppliedPlanRequest(applied_plan=working.plan, remarks=working.remarks)
        stored = self._job_manager.UpdateAppliedPlan(request)
        # Only the round that stored an intent acts on it, so no crash can lead to a second launch.
        planned = {lease.id for lease in plan.leases if lease.state == pb.Lease.STATE_PLANNED}
        for lease in stored.leases:
            if lease.id in planned and lease.state == pb.Lease.STATE_LAUNCHING:
                self._fleet.launch(lease, tokens[lease.id])
        return stored

    def _tell_of_the_list(self, working: WorkingPlan) -> None:
        is_told, error = working.plan.reason.startswith(_LIST_FAILS), self._fleet.list_error
        if working.open_tasks() and is_told != bool(error):
            working.note(_LIST_FAILS + error if error else "VMs can be listed again.")

    def _replan(self, working: WorkingPlan) -> None:
        """The search has a thread, so that the limit and the other plans are looked after meanwhile."""
        name, tasks = working.plan.name, working.unplanned_tasks()
        job_ids = sorted(task.job_id for task in tasks)
        searched_for, search = self._searches.get(name, ([], None))
        if search and not search.done():
            return
        if search is None or searched_for != job_ids:
            self._searches[name] = job_ids, self._start_search(working)
            return
        del self._searches[name]
        try:
            replanning.adopt(working, search.result())
        except ElastrainError as error:
            working.give_up(tasks, f"No new plan could be made: {error}")

    def _start_search(self, working: WorkingPlan) -> Future[Plan]:
        plan = pb.AppliedPlan()
        plan.CopyFrom(working.plan)
        request = pb.GetAppliedPlanRequest(name=plan.name, include_vm_types=True)
        plan.terms.CopyFrom(self._job_manager.GetAppliedPlan(request).terms)
        result: Future[Plan] = Future()

        def search() -> None:
            try:
                result.set_result(replanning.search(WorkingPlan(plan, working.now)))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=search, name=f"replan-{plan.id}", daemon=True).start()
        return result
