"""The model that `FederatedGLM`'s settings `family` and `link` stand for."""

from dataclasses import fields
from typing import Any

from fedspan.core.checks import check_choice
from fedspan.core.errors import SettingError
from fedspan.core.portable import import_name
from fedspan.models.glm.model import GLM, GLM_FAMILIES
from fedspan.models.glm.multinomial import Multinomial
from fedspan.models.glm.ordinal import Ordinal
from fedspan.regression.model import Model

#: The families that are models of their own.
OTHER_FAMILIES: dict[str, type[Ordinal | Multinomial]] = {
    "ordinal": Ordinal,
    "multinomial": Multinomial,
}


def model_for(family: Any, link: str | None, site_effects: bool) -> Model:
    if is_users_own(family):
        kind = import_name(family) if isinstance(family, str) else family
        if not (isinstance(kind, type) and issubclass(kind, Model)):
            raise SettingError(f"{family!r} is not a subclass of fedspan.regression.RowModel")
        if link is not None and "link" not in (each.name for each in fields(kind)):
            raise SettingError(f"{kind.__name__} has no setting link")
    else:
        check_choice("family", family, [*GLM_FAMILIES, *OTHER_FAMILIES])
        if link is not None:
            links = {**GLM_FAMILIES, **OTHER_FAMILIES}[family].links
            check_choice(f"the link of the family {family}", link, links)
        if family in GLM_FAMILIES:
            return GLM(family, link, bool(site_effects))
        kind = OTHER_FAMILIES[family]
    own: Model = kind(**({} if link is None else {"link": link}))
    return own


def is_users_own(family: Any) -> bool:
    """Whether it is a class, or names one as module:Class."""
    return isinstance(family, type) or (isinstance(family, str) and ":" in family)
