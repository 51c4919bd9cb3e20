# The baseline that sees no scene: dap/small with only the command and the ego's own history.
base: dap/small
model: {scenes: false}
stages: [planner]
