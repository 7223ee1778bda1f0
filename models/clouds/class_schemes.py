"""Class schemes: the names of a model's classes, and their ids in label files.

The names, order and defaults of these dataclasses' fields are part of the model digest.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Category:
    name: str
    raw_ids: tuple[int, ...]  # Readers map all of these to the class, and writers use the first.
    colour: tuple[int, int, int]
    asprs: int = 1  # The LAS classification code, where 1 is "unclassified".


@dataclass(frozen=True)
class ClassScheme:
    name: str
    categories: tuple[Category, ...]
    ignored_ids: tuple[int, ...] = (0,)

    @property
    def names(self) -> list[str]:
        return [category.name for category in self.categories]


SEMANTIC_KITTI = ClassScheme(
    "semantickitti",
    (
        Category("car", (10, 252), (100, 150, 245)),
        Category("bicycle", (11,), (100, 230, 245)),
        Category("motorcycle", (15,), (30, 60, 150)),
        Category("truck", (18, 258), (80, 30, 180)),
        Category("other-vehicle", (20, 13, 16, 256, 257, 259), (0, 0, 255)),
        Category("person", (30, 254), (255, 30, 30)),
        Category("bicyclist", (31, 253), (255, 40, 200)),
        Category("motorcyclist", (32, 255), (150, 30, 90)),
        Category("road", (40, 60), (255, 0, 255), 11),
        Category("parking", (44,), (255, 150, 255), 11),
        Category("sidewalk", (48,), (75, 0, 75), 2),
        Category("other-ground", (49,), (175, 0, 75), 2),
        Category("building", (50,), (255, 200, 0), 6),
        Category("fence", (51,), (255, 120, 50)),
        Category("vegetation", (70,), (0, 175, 0), 4),
        Category("trunk", (71,), (135, 60, 0), 5),
        Category("terrain", (72,), (150, 240, 80), 2),
        Category("pole", (80,), (255, 240, 150)),
        Category("traffic-sign", (81,), (255, 0, 0)),
    ),
    ignored_ids=(0, 1, 52, 99),
)
