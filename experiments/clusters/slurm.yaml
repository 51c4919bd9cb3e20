# Any Slurm cluster. Copy it for your own, or change it on the command line: cluster.partition=gpu.
scheduler: slurm
nodes: null # null keeps trainer.num_nodes
gpus: null # on each node, with one rank each; null keeps trainer.devices, and 0 asks for none
cpus_per_rank: 8
minutes: 240 # of one turn: at the limit, the job saves and queues again
warning_s: 180
partition: ""
account: ""
options: [] # further #SBATCH lines, such as --mem=0 or --constraint=h100
setup: [] # shell lines that run first, such as `module load cuda`
container: {kind: none, image: "", mounts: []} # or pyxis or apptainer
