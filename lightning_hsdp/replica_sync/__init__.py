"""All traffic between replicas, which is what travels over the slow link.

A *mode* says when the replicas average and what: gradients in each step, or weights after a round. A *wire format* says
how the values are encoded on their way. The `replica_sync` argument chooses both.

| Module | Contents |
|---|---|
| `link` | `Link`: a job's groups across replicas, and what every mode sends, such as buffers and the overflow flag |
| `modes` | `parse_mode` reads the argument, and `build_sync` makes a model's `ReplicaSync` from it |
| `all_reduce` | `ReplicaSync`, which is the interface of a mode, and the default mode, FSDP2's own all-reduce |
| `overlapped` | The mode that averages each unit's gradients in a wire format, while backward goes on |
| `diloco`, `rounds`, `delayed`, `outer` | DiLoCo: its arguments, its modes without and with a delay, and its outer optimizer |
| `wire` | The wire formats, and `Averager`, which adds error feedback to them |
| `exact` | Uncompressed means of weights and gradients, for the modes in which replicas train independently |
| `executors` | The thread or stream on which an exchange runs beside training |

To add a wire format, subclass `EncodedWire` in `wire.py` with a `name`, `bytes_per_value` and, for error feedback,
`carries`, and add an instance to `_FORMATS`. An inf or NaN must survive it, or a loss scaler would miss an overflow. Its name is then valid for
`replica_sync=` and `DiLoCo(wire=)`, `lightning-hsdp plan` counts its bytes, and checkpoints hold its residuals. Add the
name to the docstrings of those two arguments and to the help in `lightning_hsdp_cli.py`. For `plan` to recommend it,
give it a limit in `planning/link.py`.

To add a mode, subclass `ReplicaSync` in a module of its own, and give it a case in `parse_mode` and in `build_sync`. If
it has state, give it a `saved_as`. If weights differ between its replicas, `Link` must set `local_sgd` for it. Its
memory and traffic are estimated in `planning/estimate.py`.
"""
