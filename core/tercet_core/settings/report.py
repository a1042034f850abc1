"""What the reports that pods serve to the operator have in common."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Amount = Annotated[float, Field(ge=0, le=1e12)]


class ReportModel(BaseModel):
    """A report or a part of one.

    A report is complete in itself, so either side may restart between two of them. Unknown fields are
    ignored, so that an operator and an image of different versions understand each other.
    """

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)
