# The baseline that sees no scene: drivinggpt/small with only the command and the ego's own history.
base: drivinggpt/small
model: {scenes: false}
stages: [planner]
