"""BRPN: Faster R-CNN with enhanced pooling, an SVM that ranks proposals, and a tunable loss."""
