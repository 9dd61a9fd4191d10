import os

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # or Taichi reports to its makers when it starts
