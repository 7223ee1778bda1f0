// The two GLSL render passes: points into the framebuffer, then lighting onto the canvas.

/** Returns the `gl_PointSize` that the vertex shader below computes for a point at `depth`. */
export function computePointSize(pointSize, referenceDistance, depth) {
  const sizeScale = Math.sqrt(referenceDistance / depth);
  return Math.max(pointSize * Math.min(Math.max(sizeScale, 0.6), 3), 1);
}

export const POINT_SHADERS = {
  vertex: `#version 300 es
  uniform mat4 matrix;
  uniform sampler2D palette, colormap;
  uniform float pointSize, referenceDistance, minValue;
  uniform bool colourByValue;
  layout(location = 0) in vec3 position;
  layout(location = 1) in vec2 categoryAndValue;
  flat out vec3 colour;
  void main() {
    vec4 categoryColour = texelFetch(palette, ivec2(categoryAndValue.x, 0), 0);
    float value = categoryAndValue.y;
    colour = colourByValue ? textureLod(colormap, vec2(value, 0.5), 0.0).rgb : categoryColour.rgb;
    bool isVisible = categoryColour.a > 0.0 && value >= minValue;
    gl_Position = isVisible ? matrix * vec4(position, 1) : vec4(0, 0, 2, 1);
    float sizeScale = sqrt(referenceDistance / max(gl_Position.w, 1e-9));
    gl_PointSize = max(pointSize * clamp(sizeScale, 0.6, 3.0), 1.0);
  }`,
  fragment: `#version 300 es
  precision mediump float;
  flat in vec3 colour;
  out vec4 fragmentColour;
  void main() { fragmentColour = vec4(colour, 1); }`,
};

// Eye-dome lighting needs no normals: it darkens each pixel that is farther than its neighbours.
export const LIGHTING_SHADERS = {
  vertex: `#version 300 es
  void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }`,
  fragment: `#version 300 es
  precision highp float;
  uniform highp sampler2D colourBuffer, depthBuffer;
  out vec4 fragmentColour;
  // The result is inversely proportional to the distance, and 0 for the background.
  float readInverseDepth(vec2 uv) { return 1.0 - textureLod(depthBuffer, uv, 0.0).r; }
  void main() {
    vec2 texel = 1.0 / vec2(textureSize(depthBuffer, 0)), uv = gl_FragCoord.xy * texel;
    fragmentColour = textureLod(colourBuffer, uv, 0.0);
    if (fragmentColour.a == 0.0) return;
    vec4 neighbours = vec4(
      readInverseDepth(uv + vec2(texel.x, 0)), readInverseDepth(uv - vec2(texel.x, 0)),
      readInverseDepth(uv + vec2(0, texel.y)), readInverseDepth(uv - vec2(0, texel.y)));
    float occlusion = dot(max(neighbours / max(readInverseDepth(uv), 1e-9) - 1.0, 0.0), vec4(1));
    fragmentColour.rgb *= 0.6 + 0.4 * exp(-25.0 * occlusion);
  }`,
};
