"""Temporal's async client and workers behind plain calls, on a loop of their own."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Replayer, Worker

from amends.integrations.temporal import AmendsPlugin, TemporalOrchestrator

PATIENCE = 80
# Without these, no timer fires in under a second, and each task waits up to 50 ms.
_CONFIG = ['history.timerProcessorMaxTimeShift="20ms"', "history.transferProcessorMaxPollRPS=10000"]


class _Scrambling(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"reversed"}, data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(each.data[::-1]) for each in payloads]


def with_scrambling_codec(client):
    return Client(**{**client.config(), "data_converter": DataConverter(payload_codec=_Scrambling())})


class Stalling(Interceptor):
    """Holds a worker's first activity before it begins, as if the worker had been frozen with a poll open."""

    def __init__(self, gate):
        self._gates = [gate]

    def intercept_activity(self, next):
        gates = self._gates

        class Stalled(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                if gates and not activity.info().is_local:
                    held = asyncio.create_task(gates.pop().ahold())
                    while not held.done():
                        with suppress(asyncio.CancelledError):
                            await asyncio.wait([held])
                return await super().execute_activity(input)

        return Stalled(next)


class Server:
    def __init__(self, program):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self._start = {"dev_server_existing_path": program, "ip": "127.0.0.1", "dev_server_log_level": "never"}
        self._environments = {}

    def environment(self, *config):
        """One server for each configuration."""
        if config not in self._environments:
            options = [f"--dynamic-config-value={each}" for each in (*_CONFIG, *config)]
            self._environments[config] = self.wait(
                WorkflowEnvironment.start_local(**self._start, dev_server_extra_args=options)
            )
        return self._environments[config]

    def begin(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def wait(self, coroutine):
        return self.begin(coroutine).result(PATIENCE)

    def close(self):
        for environment in self._environments.values():
            self.wait(environment.shutdown())
        self.loop.call_soon_threadsafe(self.loop.stop)


class Queue:
    """`run`, `report` and the rest are the orchestrator's `arun`, `areport`, ..., waited for."""

    def __init__(self, server, *config):
        self.server, self.wait, self.begin = server, server.wait, server.begin
        self.name = f"queue-{uuid.uuid4()}"
        self.id = f"run-{uuid.uuid4()}"
        self.use(server.environment(*config).client)
        self._workers, self._processes = [], []

    def use(self, client: Client):
        self.client, self.orchestrator = client, TemporalOrchestrator(client, self.name)
        self.address = client.service_client.config.target_host

    def use_new_namespace(self, retention):
        request = RegisterNamespaceRequest(namespace=self.name, workflow_execution_retention_period=retention)
        self.wait(self.client.workflow_service.register_namespace(request))
        self.use(Client(**{**self.client.config(), "namespace": self.name}))

    def __getattr__(self, name):
        method = getattr(self.orchestrator, f"a{name}")
        return lambda *args, **kwargs: self.wait(method(*args, **kwargs))

    def run(self, saga, input=None, **options):
        return self.wait(self.orchestrator.arun(saga, input, **{"run_id": self.id, "check": False, **options}))

    def worker(self, *sagas, worker=None, runs_workflows=True, **options):
        async def start():
            plugin = AmendsPlugin(sagas, **options)
            if not runs_workflows:
                plugin.workflows = []
            apart = await Client.connect(  # one worker each
                self.address, namespace=self.client.namespace, data_converter=self.client.data_converter
            )
            return Worker(apart, task_queue=self.name, plugins=[plugin], **worker or {})

        started = self.wait(start())
        self._workers.append((started, self.begin(started.run())))

    def worker_process(self, fault, folder, timeout=30.0):
        """A worker for the travel saga. Its hashes are seeded differently from ours."""
        script = Path(__file__).with_name("travel_worker.py")
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3]), "PYTHONHASHSEED": "random"}
        self._processes.append(
            subprocess.Popen(
                [sys.executable, script, self.address, self.name, fault, folder, str(timeout)], env=environment
            )
        )
        return self._processes[-1]

    def stop_workers(self, meanwhile=None):
        for process in self._processes:
            process.kill()
            process.wait()
        while self._workers:
            worker, running = self._workers.pop()
            stopping = self.begin(worker.shutdown())
            if meanwhile is not None:
                time.sleep(1)  # for it to stop polling
                meanwhile()
            stopping.result(PATIENCE)
            running.result(PATIENCE)

    def shell(self, command):
        environment = {**os.environ, "TEMPORAL_ADDRESS": self.address}
        return subprocess.run(command, shell=True, env=environment, capture_output=True, text=True, timeout=PATIENCE)

    def handle(self, workflow_id=None):
        return self.client.get_workflow_handle(workflow_id or self.id)

    def histories(self, workflow_id=None):
        """Of each execution that was continued as new, and of the last."""
        found = [self.wait(self.handle(workflow_id).fetch_history())]
        while earlier := found[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id:
            handle = self.client.get_workflow_handle(workflow_id or self.id, run_id=earlier)
            found.insert(0, self.wait(handle.fetch_history()))
        return found

    def activities(self):
        """What the run scheduled, such as "flight action"."""
        events = (event for history in self.histories() for event in history.events)
        scheduled = (event for event in events if event.HasField("activity_task_scheduled_event_attributes"))
        return [json.loads(event.user_metadata.summary.data or '"recall"') for event in scheduled]

    def lose(self, activity_id):
        """Has Temporal give an activity up, as it does when a worker falls silent."""
        handle = self.client.get_async_activity_handle(workflow_id=self.id, run_id=None, activity_id=activity_id)
        self.wait(handle.fail(RuntimeError("lost")))

    def pending(self):
        return sorted(
            each.activity_id for each in self.wait(self.handle().describe()).raw_description.pending_activities
        )

    def replay(self, histories=None):
        async def replay():
            replayer = Replayer(workflows=[], data_converter=self.client.data_converter, plugins=[AmendsPlugin()])
            return [await replayer.replay_workflow(each) for each in histories or await retained()]

        async def retained():
            query = f"TaskQueue = '{self.name}' AND WorkflowType != 'amends.saga'"  # Format 1 is read, not replayed.
            if self.client.namespace == self.name:  # a closed one may go while it is being read
                query += " AND ExecutionStatus = 'Running'"
            return [each async for each in self.client.list_workflows(query).map_histories()]

        return self.wait(replay())
