from fa4opt.workloads.quantizing import Descales as Descales
