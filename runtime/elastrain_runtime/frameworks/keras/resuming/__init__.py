"""What a checkpoint holds of a call to `fit`, and how a resume brings it back."""
