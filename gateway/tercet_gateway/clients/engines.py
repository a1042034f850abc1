"""The client for each engine."""

from tercet_core.settings.process import EngineName
from tercet_gateway.clients.base import WorkerClient
from tercet_gateway.clients.grpc.client import GrpcWorkerClient
from tercet_gateway.clients.vllm.client import VllmWorkerClient

ENGINE_CLIENTS: dict[EngineName, type[WorkerClient]] = {"tercet": GrpcWorkerClient, "vllm": VllmWorkerClient}
