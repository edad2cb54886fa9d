"""An EngineClient made of replicas."""
