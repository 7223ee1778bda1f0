// The WebGL 2 renderer. Points accumulate in an offscreen framebuffer, so that one image can be
// drawn over several frames.

import { CATEGORY_OFFSET, STRIDE } from "./points.js";
import { LIGHTING_SHADERS, POINT_SHADERS } from "./shaders.js";

// Each key is the name of a sampler uniform.
const TEXTURE_UNITS = { palette: 0, colormap: 1, colourBuffer: 2, depthBuffer: 3 };
const FLOAT_BYTES = 4;

export class Renderer {
  constructor(canvas) {
    const gl = canvas.getContext("webgl2", { antialias: false, depth: false });
    if (!gl) throw new Error("WebGL 2 is disabled or unsupported in this browser");
    this.gl = gl;
    this.pointProgram = linkProgram(gl, POINT_SHADERS);
    this.lightingProgram = linkProgram(gl, LIGHTING_SHADERS);
    this.textures = Object.values(TEXTURE_UNITS).map((unit) => createTexture(gl, unit));
    this.framebuffer = gl.createFramebuffer();
    this.vertexArray = gl.createVertexArray();
    gl.bindVertexArray(this.vertexArray);
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    const strideBytes = FLOAT_BYTES * STRIDE;
    for (const [location, size, offset] of [[0, 3, 0], [1, 2, CATEGORY_OFFSET]]) {
      gl.enableVertexAttribArray(location);
      gl.vertexAttribPointer(location, size, gl.FLOAT, false, strideBytes, FLOAT_BYTES * offset);
    }
    gl.enable(gl.DEPTH_TEST);
  }

  uploadVertices(data) {
    this.gl.bufferData(this.gl.ARRAY_BUFFER, data, this.gl.STATIC_DRAW);
  }

  /** Clears the framebuffer. `palette` holds RGBA bytes per category, and alpha 0 hides one. */
  beginImage(width, height, { matrix, palette, colormap, ...scalarUniforms }) {
    const { gl, pointProgram } = this;
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer);
    if (width !== this.width || height !== this.height) this.#resizeFramebuffer(width, height);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    this.#uploadTexture("palette", palette.length / 4, 1, palette);
    this.#uploadTexture("colormap", colormap.length / 4, 1, colormap);
    gl.useProgram(pointProgram);
    gl.uniformMatrix4fv(gl.getUniformLocation(pointProgram, "matrix"), true, matrix);
    for (const [name, value] of Object.entries(scalarUniforms)) {
      gl.uniform1f(gl.getUniformLocation(pointProgram, name), value);
    }
  }

  /** Draws points into the framebuffer, and returns the elapsed time in milliseconds. */
  drawPoints(firstIndex, count) {
    const { gl } = this;
    const waitForGpu = () =>
      gl.readPixels(0, 0, 1, 1, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(4));
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer);
    gl.bindVertexArray(this.vertexArray);
    gl.useProgram(this.pointProgram);
    waitForGpu();
    const startTime = performance.now();
    gl.drawArrays(gl.POINTS, firstIndex, count);
    waitForGpu();
    return performance.now() - startTime;
  }

  /** Draws the framebuffer onto the canvas, with lighting. */
  presentImage() {
    const { gl } = this;
    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.bindVertexArray(null);
    gl.useProgram(this.lightingProgram);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }

  #resizeFramebuffer(width, height) {
    const { gl } = this;
    for (const target of [this, gl.canvas]) Object.assign(target, { width, height });
    gl.viewport(0, 0, width, height);
    this.#uploadTexture("colourBuffer", width, height, null);
    const depthFormats = [gl.DEPTH_COMPONENT24, gl.DEPTH_COMPONENT, gl.UNSIGNED_INT];
    this.#uploadTexture("depthBuffer", width, height, null, depthFormats);
    const attachments = { colourBuffer: gl.COLOR_ATTACHMENT0, depthBuffer: gl.DEPTH_ATTACHMENT };
    for (const [name, attachment] of Object.entries(attachments)) {
      const texture = this.textures[TEXTURE_UNITS[name]];
      gl.framebufferTexture2D(gl.FRAMEBUFFER, attachment, gl.TEXTURE_2D, texture, 0);
    }
  }

  #uploadTexture(name, width, height, bytes, formats) {
    const { gl } = this;
    const [internalFormat, format, type] = formats ?? [gl.RGBA8, gl.RGBA, gl.UNSIGNED_BYTE];
    gl.activeTexture(gl.TEXTURE0 + TEXTURE_UNITS[name]);
    gl.texImage2D(gl.TEXTURE_2D, 0, internalFormat, width, height, 0, format, type, bytes);
  }
}

function linkProgram(gl, { vertex, fragment }) {
  const program = gl.createProgram();
  for (const [type, source] of [[gl.VERTEX_SHADER, vertex], [gl.FRAGMENT_SHADER, fragment]]) {
    const shader = gl.createShader(type);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
    throw new Error(`a shader program failed to link (${gl.getProgramInfoLog(program)})`);
  }
  gl.useProgram(program);
  for (const [name, unit] of Object.entries(TEXTURE_UNITS)) {
    gl.uniform1i(gl.getUniformLocation(program, name), unit);
  }
  return program;
}

/** Creates a texture that stays bound to the texture unit `unit`. */
function createTexture(gl, unit) {
  const texture = gl.createTexture();
  gl.activeTexture(gl.TEXTURE0 + unit);
  gl.bindTexture(gl.TEXTURE_2D, texture);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_S, gl.CLAMP_TO_EDGE);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_T, gl.CLAMP_TO_EDGE);
  return texture;
}
