from dpmerge_core.cli import main

raise SystemExit(main())
