"""The attention kernels that freenorm is compared with."""
