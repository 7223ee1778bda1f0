# The recipe for the next bundled model, for one GPU and 16 CPU cores. It has not been run in full.
architecture:
  widths: [32, 32, 32, 48, 64, 96]
  encoder_depths: [0, 2, 2, 2, 2, 2]
  decoder_depths: [0, 1, 1, 1, 1]
augmentation:
  merge: 0.45
  voxel_thin: 0.1
  scan_patterns: 0.2
  tilt_deg: 3
  look_higher: 0.3
  drop_beams: 0.3
  drop_intensity: 0.25
datasets:
  # The road surfaces of adjacent KITTI-360 scans are about 0.2 m apart under their poses.
  kitti360: {labels: kitti360, weight: 1.5, merge: false}
  mcd: {labels: mcd, weight: 2.2}
  boxes: {weight: 2.2, pseudo_labels: true}
# Sequence 08 is in neither split. The validation split is used only to fit the temperature.
train: 00,01,02,03,04,05,06,07,09,kitti360/00:0-44,mcd,boxes
val: 10,kitti360/00:46-49
temperature: null
completion: false
batch: 24
learning_rate: 0.004
weight_decay: 0.15
steps: 1000000
max_minutes: 7
validate_every: 3000
checkpoint_every: 1000
validation_scans: 14
loaders: 14
cache_mb: 24000
notice: >-
  For non-commercial use only (CC BY-NC-SA 4.0). Trained on KITTI (Geiger et al., CVPR 2012;
  CC BY-NC-SA 3.0), SemanticKITTI (Behley et al., ICCV 2019; CC BY-NC-SA 4.0), KITTI-360 (Liao et
  al., TPAMI 2022; CC BY-NC-SA 3.0) and MCD (Nguyen et al., CVPR 2024; CC BY-NC-SA 4.0).
