"""What `dyt bench` measures. Not part of the public interface."""
