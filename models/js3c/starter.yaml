# The configuration that trained the bundled model. docs/reference/model-card.md has the commands.
completion: false
augmentation: {kerbs_after: 3119}
val: "08"
notice: >-
  For non-commercial use only (CC BY-NC-SA 4.0). Trained on KITTI's scans (Geiger et al., CVPR 2012;
  CC BY-NC-SA 3.0) with SemanticKITTI's labels (Behley et al., ICCV 2019; CC BY-NC-SA 4.0).
