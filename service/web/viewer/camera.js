// A perspective camera that orbits a target.

import { addScaled, clamp, cross, dot, normaliseVector, scaleVector } from "./vectors.js";

const HALF_FIELD_OF_VIEW = (22.5 * Math.PI) / 180; // along the image's shorter side
const FOCAL_LENGTH = 1 / Math.tan(HALF_FIELD_OF_VIEW);

export class Camera {
  /** The initial view contains a sphere of `radius`. At yaw 0, the camera looks along `forward`. */
  constructor({ up, forward, yaw, pitch }, radius) {
    this.up = normaliseVector(up);
    const left = cross(this.up, forward);
    this.left = normaliseVector(Math.hypot(...left) > 1e-3 ? left : cross(this.up, [0, 0, 1]));
    this.forward = cross(this.left, this.up);
    this.initialPose = { yaw, pitch, distance: radius / Math.sin(HALF_FIELD_OF_VIEW) };
    this.verticalFocalLength = FOCAL_LENGTH;
    this.resetView();
  }

  resetView() {
    Object.assign(this, this.initialPose, { target: [0, 0, 0] });
  }

  rotateView(yawDelta, pitchDelta) {
    this.yaw += yawDelta;
    this.pitch = clamp(this.pitch + pitchDelta, -Math.PI / 2, Math.PI / 2);
  }

  /** Moves the image right by `dx` and down by `dy`, both as fractions of its height. */
  panView(dx, dy) {
    const [right, up] = this.computeAxes();
    const height = (2 * this.distance) / this.verticalFocalLength;
    this.target = addScaled(addScaled(this.target, right, -dx * height), up, dy * height);
  }

  zoomView(factor) {
    const initialDistance = this.initialPose.distance;
    this.distance = clamp(this.distance / factor, initialDistance / 1000, initialDistance * 100);
  }

  /** Returns the image's right and up vectors, and the view direction. */
  computeAxes() {
    const { yaw, pitch } = this;
    const heading = addScaled(scaleVector(this.forward, Math.cos(yaw)), this.left, Math.sin(yaw));
    const direction = addScaled(scaleVector(heading, Math.cos(pitch)), this.up, -Math.sin(pitch));
    const right = cross(heading, this.up);
    return [right, cross(right, direction), direction];
  }

  /** Returns the row-major view-projection matrix, whose far plane is at infinity. */
  computeMatrix(aspectRatio) {
    const [right, up, direction] = this.computeAxes();
    const eye = addScaled(this.target, direction, -this.distance);
    const createRow = (axis, factor) => scaleVector([...axis, -dot(axis, eye)], factor);
    const wRow = createRow(direction, 1);
    const zRow = addScaled(wRow, [0, 0, 0, -this.distance / 50]);
    this.verticalFocalLength = FOCAL_LENGTH * Math.min(aspectRatio, 1);
    const xRow = createRow(right, this.verticalFocalLength / aspectRatio);
    return [...xRow, ...createRow(up, this.verticalFocalLength), ...zRow, ...wRow];
  }
}
