"""Random outdoor and indoor scenes in metres with z up, as ellipsoids and boxes.

They are coarse and widely varied, for training the orientation estimator without outside data.
"""

import numpy as np

from models.array_types import Array

# A primitive is its centre (3), its half size (3) and these columns. Inside it, a ray travels an
# exponentially distributed distance with the mean FREE_PATH.
YAW, IS_ELLIPSOID, FREE_PATH = 6, 7, 8
HALF_LENGTH_M = 45.0


def build_random_scene(rng: np.random.Generator) -> tuple[Array, float]:
    """Return (P, 9) primitives on the plane z = 0, and the half width of the road along x."""
    builder = _SceneBuilder(rng)
    if rng.random() < 0.08:
        builder.add_interior()
    else:
        for side in -1, 1:
            builder.add_roadside(side)
        builder.add_traffic()
        builder.add_clutter()
    return np.array(builder.primitives, np.float32).reshape(-1, 9), builder.half_width


class _SceneBuilder:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.primitives = rng, list[tuple[float, ...]]()
        self.half_width = self.draw_size(2, 12)
        self.cross_street_x = rng.uniform(-25, 25) if rng.random() < 0.4 else np.inf

    def draw_size(self, minimum: float, maximum: float) -> float:
        """Draw from the log-uniform distribution."""
        return float(minimum * (maximum / minimum) ** self.rng.random())

    def draw_positions(self, probability: float, minimum: float, maximum: float) -> list[float]:
        """With `probability`, return x coordinates of a row whose mean spacing is in the range."""
        if self.rng.random() > probability:
            return []
        spacing = self.draw_size(minimum, maximum)
        x = np.arange(-HALF_LENGTH_M, HALF_LENGTH_M, spacing)
        x += spacing * (self.rng.random() + self.rng.normal(0, self.draw_size(0.02, 0.4), len(x)))
        is_present = self.rng.random(len(x)) < self.rng.uniform(0.4, 1.1)
        return list(x[is_present & (np.abs(x - self.cross_street_x) > 7)])

    def add_solid(
        self,
        base: tuple[float, float, float],
        size: tuple[float, float, float],
        yaw: float = 0,
        is_ellipsoid: bool = False,
        free_path: float = 0,
    ) -> None:
        centre = base[0], base[1], base[2] + size[2] / 2
        self.primitives.append((*centre, *np.divide(size, 2), yaw, is_ellipsoid, free_path))

    def add_vehicle(self, x: float, y: float, yaw: float) -> None:
        if self.rng.random() < 0.12:
            size = self.draw_size(5, 13), self.rng.uniform(2, 2.6), self.rng.uniform(1.8, 3.4)
            self.add_solid((x, y, 0.3), size, yaw)
            return
        length, width, waist, cabin = self.rng.uniform((3.5, 1.6, 0.6, 0.4), (5, 1.9, 0.9, 0.7))
        self.add_solid((x, y, 0.2), (length, width, waist), yaw, free_path=0.05)
        size = length * 0.55, width * 0.85, cabin
        self.add_solid((x, y, 0.2 + waist), size, yaw, free_path=self.draw_size(0.1, 1.5))

    def add_tree(self, x: float, y: float) -> None:
        base, width, trunk = (
            self.draw_size(0.7, 5),
            self.draw_size(2, 11),
            self.draw_size(0.15, 0.7),
        )
        self.add_solid((x, y, 0), (trunk, trunk, base + width / 3))
        size = width, width, width * self.draw_size(0.7, 2)
        self.add_solid((x, y, base), size, 0, True, self.draw_size(0.4, 3))

    def add_shrub(self, x: float, y: float) -> None:
        height = self.draw_size(0.3, 4)
        size = (
            height * self.draw_size(1, 4) + 0.5,
            height * self.draw_size(0.7, 2) + 0.5,
            2 * height,
        )
        self.add_solid((x, y, -height), size, self.rng.normal(), True, self.draw_size(0.1, 0.8))

    def add_roadside(self, side: int) -> None:
        rng, edge = self.rng, self.half_width
        if rng.random() < 0.6:
            self.add_solid((0, side * (edge + 30), 0), (200, 60, rng.uniform(0.05, 0.2)))
        boundary = edge + self.draw_size(0.5, 9)
        height, thickness = self.draw_size(0.6, 3.5), self.draw_size(0.1, 2)
        for x in self.draw_positions(0.65, 6, 20):  # fences, walls and hedges
            size = self.draw_size(6, 25), thickness, height * self.draw_size(0.7, 1.4)
            free_path = self.draw_size(0.02, 0.5)
            self.add_solid((x, side * boundary, 0), size, rng.normal(0, 0.03), False, free_path)
        setback, height = self.draw_size(0.3, 20), self.draw_size(4, 25)
        yaw_spread = self.draw_size(0.005, 0.6)
        for x in self.draw_positions(0.7, 10, 30):  # buildings
            size = self.draw_size(7, 30), self.draw_size(7, 18), height * self.draw_size(0.6, 1.6)
            y = side * (boundary + setback * self.draw_size(0.6, 1.6) + size[1] / 2)
            self.add_solid((x, y, 0), size, rng.normal(0, yaw_spread), False, 0.03)
        for depth in self.draw_size(0.5, 6), self.draw_size(5, 25):
            for x in self.draw_positions(0.55, 4, 25):
                self.add_tree(x, side * (edge + depth * self.draw_size(0.6, 1.6)))
        depth = self.draw_size(1.5, 14)
        for x in self.draw_positions(0.65, 1.5, 15):
            self.add_shrub(x, side * (edge + 1 + depth * self.draw_size(0.4, 2)))
        for x in self.draw_positions(0.7, 8, 35):  # poles
            self.add_solid((x, side * (edge + 0.6), 0), (0.15, 0.15, self.draw_size(1, 10)))
        yaw = float(rng.choice([0, 0, 0, 0.8, np.pi / 2]))
        for x in self.draw_positions(0.55, *((3, 6) if yaw else (5.5, 12))):
            self.add_vehicle(x, side * (edge + 0.3 + yaw), yaw)

    def add_traffic(self) -> None:
        for x in self.draw_positions(0.6, 5, 50):
            y = self.rng.uniform(-1, 1) * (self.half_width - 1)
            self.add_vehicle(x, y, self.rng.normal(0, 0.1))
        if self.rng.random() < 0.04:  # a bridge
            base = self.rng.uniform(-20, 20), 0.0, self.rng.uniform(4, 7)
            self.add_solid(base, (self.draw_size(5, 40), 60, 1.5))
        if self.rng.random() < 0.3:  # the building at the end of a street
            base = self.rng.choice([-1, 1]) * self.rng.uniform(18, 45), self.rng.normal(0, 8), 0.0
            self.add_solid(base, (12, self.draw_size(8, 40), self.draw_size(4, 25)))

    def add_clutter(self) -> None:
        """Add people, street furniture, and off-road vegetation and vehicles."""
        for _ in range(int(self.draw_size(1, 40))):
            x, y = self.rng.normal(0, 14, 2)
            y += np.sign(y) * self.half_width * self.rng.uniform(0.5, 1)
            match self.rng.integers(6):
                case 0:
                    self.add_solid((x, y, 0), (0.5, 0.5, self.rng.uniform(1.5, 1.9)), 0, True)
                case 1:
                    self.add_tree(x, y)
                case 2:
                    self.add_shrub(x, y)
                case 3:
                    self.add_vehicle(x, y, self.rng.uniform(0, np.pi))
                case _:
                    size = self.draw_size(0.2, 6), self.draw_size(0.1, 2), self.draw_size(0.4, 2.5)
                    self.add_solid((x, y, 0), size, self.rng.normal(0, 0.5), False, 0.1)

    def add_interior(self) -> None:
        """Add a room, corridor, tunnel or garage, with objects on its floor."""
        height, half_length = self.draw_size(2.4, 7), self.draw_size(3, 45)
        self.add_solid((0, 0, height), (200, 200, 1))
        for side in -1, 1:
            self.add_solid((0, side * (self.half_width + 0.5), 0), (200, 1, height))
            self.add_solid((side * half_length, 0, 0), (1, 200, height))
        for _ in range(int(self.draw_size(4, 40))):
            x, y = self.rng.uniform(-1, 1, 2) * (half_length, self.half_width)
            size = self.draw_size(0.4, 4), self.draw_size(0.3, 1.5), self.draw_size(0.5, 2.2)
            self.add_solid((x, y, 0), size, float(self.rng.choice([0.0, np.pi / 2])), False, 0.1)
