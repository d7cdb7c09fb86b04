from lightning_hsdp.cli.main import main

raise SystemExit(main())
