"""A task of several steps for the OpenAI Agents SDK: one tool runs here, and Python runs in the pool.

make up ARGS=deploy/examples/agents-local.yaml
pip install openai-agents
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python deploy/examples/agents_sdk.py
"""

from agents import Agent, CodeInterpreterTool, ModelSettings, Runner, function_tool, set_tracing_disabled

PRICES = {"widget": 1234, "gadget": 871}


@function_tool
def get_price(product: str) -> str:
    """Look up the price of one product."""
    price = PRICES.get(product.lower().removesuffix("s"))
    return f"One {product} costs {price} dollars." if price else f"There is no {product}."


buyer = Agent(
    name="Buyer",
    model="smol",
    tools=[get_price, CodeInterpreterTool({"type": "code_interpreter", "container": {"type": "auto"}})],
    model_settings=ModelSettings(temperature=0, max_tokens=300, parallel_tool_calls=False),
)

if __name__ == "__main__":
    set_tracing_disabled(True)  # Traces would go to OpenAI.
    history = []
    # So small a model does better when it is given one step at a time.
    for step in ("What does a widget cost?", "Use Python to multiply that price by 5678."):
        result = Runner.run_sync(buyer, [*history, {"role": "user", "content": step}])
        history = result.to_input_list()
        calls = [item.raw_item.type for item in result.new_items if item.type == "tool_call_item"]
        print(f"{step}\n  {', '.join(calls)}\n  {result.final_output}")
