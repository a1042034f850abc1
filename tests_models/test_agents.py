"""Real models call tools in their own formats, through the OpenAI Agents SDK."""

import json
from contextlib import asynccontextmanager

import agents
import openai
from tests_models.real_models import REAL_MODELS

from support.processes import gateway, running, worker

CUSTOMERS = {"ada lovelace": "C-1815"}
BALANCES = {"C-1815": 2741}


@asynccontextmanager
async def served(name):
    model = REAL_MODELS[name].model_copy(update={"weights": "int8", "max_context": 4096})
    decode = worker("decode", (model,), threads=2)
    with running(decode, gateway([], [decode], (model,))) as (_, front):
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{front.url}/v1", api_key="x", http_client=transport, timeout=1500, max_retries=0
        ) as client:
            yield client


def clerk(model, made, **settings):
    """Its second call needs the result of its first."""

    @agents.function_tool
    def find_customer(name: str) -> str:
        """Finds a customer's id by their full name."""
        made.append(("find_customer", name))
        return json.dumps({"customer_id": CUSTOMERS.get(name.lower())})

    @agents.function_tool
    def get_balance(customer_id: str) -> str:
        """Gets the balance of a customer's account. It needs the id that find_customer gives."""
        made.append(("get_balance", customer_id))
        return json.dumps({"balance": BALANCES.get(customer_id)})

    model_settings = agents.ModelSettings(temperature=0, max_tokens=700, **settings)
    return agents.Agent(
        "clerk", model=model, tools=[find_customer, get_balance], model_settings=model_settings
    )


async def test_smollm3_reasons_and_then_chains_two_calls():
    async with served("smollm3") as client:
        made = []
        agent = clerk(agents.OpenAIResponsesModel("smollm3", client), made, reasoning={"effort": "low"})
        agent.instructions = "Use the tools, one call at a time. Think briefly."
        question = "What is Ada Lovelace's balance?"
        result = agents.Runner.run_streamed(
            agent, question, run_config=agents.RunConfig(tracing_disabled=True)
        )
        assert [event async for event in result.stream_events()]
    print(json.dumps(result.to_input_list(), indent=1), result.context_wrapper.usage)
    assert made == [("find_customer", "Ada Lovelace"), ("get_balance", "C-1815")]
    assert "2741" in result.final_output.replace(",", "") and "<" not in result.final_output
    thoughts = [it.raw_item.content[0].text for it in result.new_items if it.type == "reasoning_item"]
    assert thoughts and all(it and "think>" not in it for it in thoughts)


async def test_granite_calls_a_tool_of_its_own_accord_and_reads_its_result():
    async with served("granite") as client:
        made = []
        agent = clerk(agents.OpenAIChatCompletionsModel("granite", client), made)
        question = "Get the balance of the customer with the id C-1815."
        result = await agents.Runner.run(agent, question, run_config=agents.RunConfig(tracing_disabled=True))
    print(json.dumps(result.to_input_list(), indent=1))
    assert ("get_balance", "C-1815") in made
    assert "2741" in result.final_output.replace(",", "")
