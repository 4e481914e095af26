import sys
from pathlib import Path

# The modules named passes_* are shared by these tests.
sys.path.insert(0, str(Path(__file__).parent))
