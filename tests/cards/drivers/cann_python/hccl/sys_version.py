__sys_version__ = "8.2.0"
