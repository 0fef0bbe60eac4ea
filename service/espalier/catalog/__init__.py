"""Items, their schema, changes to them and filters over them. It knows no model."""
