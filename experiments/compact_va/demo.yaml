# What `tokendrive demo` trains, once as COMPACT-VA and once with model.variant=short.
base: compact_va/small
