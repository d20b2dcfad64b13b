import sys

collect_ignore = ["test_processes.py", "test_failing_disks.py"] if sys.platform == "win32" else []
