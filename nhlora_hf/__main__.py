import sys

from nhlora_hf.cli.main import main

sys.exit(main())
