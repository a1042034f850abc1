"""The custom resources as pydantic models. The CRDs and the field reference are generated from them."""
