"""The GPU backends. A module that imports a vendor library is itself imported only once the driver has answered."""
